-- What each member has paid so far.
MODEL (
  name marts.member_value,
  kind FULL,
  owner marketing,
  tags (marketing),
  grain member_id
);

SELECT members.member_id, members.plan, SUM(rides.fare_cents)::INT AS paid_cents
FROM core.members AS members
JOIN core.priced_rides AS rides ON rides.member_id = members.member_id
WHERE members.valid_to IS NULL
GROUP BY 1, 2
