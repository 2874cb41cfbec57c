"""The viewer: what a lens reads of one example, at each stage and position."""
