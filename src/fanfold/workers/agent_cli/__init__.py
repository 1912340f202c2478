"""What the workers that drive a vendor's agent CLI share."""
