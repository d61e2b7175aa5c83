"""What a build records about its cost: the statements of each launch, their estimated times, and findings."""
