"""From users' files to packed batches: row, Conversation, Example, Batch."""
