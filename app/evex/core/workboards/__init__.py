"""The rules of workboards: what a plan may hold, how its items move, and what starts next."""
