"""Looking at a run from outside: asking its peers, and showing it in a terminal or a browser."""
