"""Makes Airflow's DAGs and tasks of a blueprint."""
