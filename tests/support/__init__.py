"""Real projects, databases and Airflow runs for the tests."""
