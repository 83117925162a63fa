"""Training on a user's own files. Each task has its batches, which import Lightning, and its job, which does not."""
