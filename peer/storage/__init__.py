"""What a peer keeps in its folder."""
