"""All that needs the database: storing usage, the Files and Batches API, and running batches."""
