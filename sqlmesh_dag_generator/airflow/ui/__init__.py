"""The status page. It reads only what tasks left in Airflow's database."""
