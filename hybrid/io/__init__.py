"""File access: images, tables, paths, caches and progress output."""
