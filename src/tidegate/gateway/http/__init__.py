"""HTTP/1.1 toward clients and toward engines. It knows nothing of queues, tenants or models."""
