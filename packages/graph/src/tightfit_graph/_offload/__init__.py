"""Where parked values go, and the ops that take them there and back."""
