"""What happens in backward: early gradients, the update, and checks of saved tensors."""
