"""The operator's pages and event stream."""
