-- How the worktrees of pruned boards are named, so that `evex clean` does not take them for another EVEX's.
CREATE TABLE pruned_boards (folder_prefix TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE INDEX events_of_approvals ON events (time) WHERE kind IN ('APPROVAL_CHANGED', 'BUDGET_CHANGED');
