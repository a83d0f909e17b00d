"""Reports over the whole board: its summary, the digest, the status, inboxes and stalls."""
