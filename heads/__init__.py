"""Decision heads that train through a live trace. This release has none."""
