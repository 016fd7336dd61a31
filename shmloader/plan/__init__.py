"""What to do, and in which order: events in, commands out, with no socket, clock or process."""
