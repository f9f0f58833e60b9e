"""Background subtraction for fixed cameras, online and offline."""
