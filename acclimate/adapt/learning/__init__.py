"""What runs inside the sidecar process, and the only torch in `adapt`."""
