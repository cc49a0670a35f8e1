"""Where a run's host memory went. It is counted around each test, and searched for only once it is a lot."""
