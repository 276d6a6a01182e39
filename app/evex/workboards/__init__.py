"""Plans of many items, which run, review and merge by themselves."""
