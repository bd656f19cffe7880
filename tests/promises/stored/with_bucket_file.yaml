worker_urls: ["127.0.0.1:9001", "127.0.0.1:9002", "127.0.0.1:9003"]
bucket_config: buckets.json
