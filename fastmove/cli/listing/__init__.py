"""What a pickle holds, by key path, found without running it."""
