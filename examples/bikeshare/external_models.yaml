- name: raw.rides
  description: Rides as the docks report them.
  columns:
    ride_id: int
    member_id: int
    station_id: int
    started_at: timestamp
    seconds: int
- name: raw.member_changes
  description: One row each time that a member's plan is set.
  columns:
    member_id: int
    plan: text
    changed_at: timestamp
