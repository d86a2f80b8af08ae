"""Private: which byte ranges of which files a read takes, and the states that say how far it has got."""
