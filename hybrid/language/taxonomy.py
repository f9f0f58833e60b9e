"""The tree of classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True)
class Taxonomy:
    """Taxon groups and their members. The default is the single unnamed leaf of a file without `classes`."""

    root: str = ""
    members: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    other_leaves: frozenset[str] = frozenset()
    """The `other_<group>` leaves that `...` added. They appear in `members` like any leaf."""

    @cached_property
    def _tree(self) -> nx.DiGraph[str]:
        import networkx as nx  # importing it takes longer than parsing a rule file

        return nx.DiGraph({self.root: (), **self.members})

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every taxon group and leaf in declaration order, the root first."""
        from networkx import dfs_preorder_nodes

        return tuple(dfs_preorder_nodes(self._tree, self.root))

    @cached_property
    def leaves(self) -> tuple[str, ...]:
        """The K axis of every array."""
        return tuple(name for name in self.names if name not in self.members)

    @cached_property
    def groups(self) -> tuple[str, ...]:
        """The taxon groups (inner nodes), in declaration order."""
        return tuple(name for name in self.names if name in self.members)

    @cached_property
    def answers(self) -> tuple[str, ...]:
        """The names that a verdict can answer: all except the root and the `other_` leaves."""
        return tuple(name for name in self.names[1:] if name not in self.other_leaves)

    @cached_property
    def lineage(self) -> Mapping[str, tuple[str, ...]]:
        """For each name, the path from the root down to it, both included."""
        from networkx import single_source_shortest_path

        paths = single_source_shortest_path(self._tree, self.root)
        return {name: tuple(path) for name, path in paths.items()}

    @cached_property
    def leaf_ranges(self) -> Mapping[str, range]:
        """For each name, the indices in `leaves` of its descendants, which are always contiguous."""
        first_indices: dict[str, int] = {}
        last_indices: dict[str, int] = {}
        for index, leaf in enumerate(self.leaves):
            for name in self.lineage[leaf]:
                first_indices.setdefault(name, index)
                last_indices[name] = index
        return {name: range(first_indices[name], last_indices[name] + 1) for name in self.names}

    def is_a(self, name: str, taxon_group: str) -> bool:
        """Returns whether `name` is `taxon_group` or one of its descendants."""
        return taxon_group in self.lineage[name]
