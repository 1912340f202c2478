"""What a run tells other systems: traces and alerts."""
