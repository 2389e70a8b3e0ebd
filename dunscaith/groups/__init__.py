"""Jobs that belong together: a sweep's members, a service's replicas, and a chain."""
