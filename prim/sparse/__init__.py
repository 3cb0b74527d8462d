"""Jacobians, Hessians and higher derivative tensors, at the cost of their nonzeros."""
