"""The kinds of local code. Each gives a subclass of `covey.ir.bodies.Body`."""
