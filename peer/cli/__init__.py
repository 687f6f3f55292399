"""What the commands share: flags, exit statuses and signals."""
