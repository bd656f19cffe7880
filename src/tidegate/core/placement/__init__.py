"""Which engine gets a request: routes, pools, policies and the gate."""
