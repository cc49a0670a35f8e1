"""Finding by replays why a test ends otherwise in the suite than alone."""
