"""What people do with runs: hold one open, detach, steer, apply and clean."""
