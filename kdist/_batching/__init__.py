"""From a public function's arguments to the operands of the ops, on a device or from the host."""
