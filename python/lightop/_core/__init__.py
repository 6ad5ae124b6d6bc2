"""What every op and adapter stands on: the C ABI, the declarations' vocabulary and the backends' interface."""
