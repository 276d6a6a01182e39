"""Routes, their guards and the dashboard."""
