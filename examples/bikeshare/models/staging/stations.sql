-- The docking stations, kept by hand.
MODEL (
  name staging.stations,
  kind SEED (path '../../seeds/stations.csv'),
  columns (station_id INT, station TEXT, district TEXT),
  owner operations,
  grain station_id
);
