import gc

from hybrid.io.paths import get_bundled_path


def test_command_unfreezes_heap_on_exit(run_cli):
    """Frozen objects are never collected, and triton's bindings report them as leaks at exit."""
    assert run_cli("reason", get_bundled_path("rules", "mammals.rules")).exit_code == 0
    assert gc.get_freeze_count() == 0
