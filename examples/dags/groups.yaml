# yaml-language-server: $schema=../../docs/config.schema.json
sqlmesh:
  project_path: ../bikeshare

generation:
  interval_window: sqlmesh
  task_groups: schema

selectors:
  live: owner:operations

dag_groups:
  - dag_id: bikeshare_operations
    select: selector:live
  - dag_id: bikeshare_finance
    select: tag:finance
    wait_for_upstream: dataset
  - dag_id: bikeshare_marketing
    select: tag:marketing
    wait_for_upstream: sensor
