a_minute_that_was_begun_counts:
  model: staging.rides
  vars: {start: 2026-01-01, end: 2026-01-01}
  inputs:
    raw.rides:
      - {ride_id: 1, member_id: 1, station_id: 1, started_at: 2026-01-01 08:00:00, seconds: 61}
  outputs:
    query:
      - {ride_id: 1, member_id: 1, station_id: 1, started_at: 2026-01-01 08:00:00, minutes: 2}

the_first_ten_minutes_are_free:
  model: core.priced_rides
  inputs:
    staging.rides:
      - {ride_id: 1, member_id: 1, station_id: 1, started_at: 2026-01-01 08:00:00, minutes: 10}
      - {ride_id: 2, member_id: 1, station_id: 1, started_at: 2026-01-01 09:00:00, minutes: 12}
  outputs:
    partial: true
    query:
      - {ride_id: 1, fare_cents: 100}
      - {ride_id: 2, fare_cents: 130}
