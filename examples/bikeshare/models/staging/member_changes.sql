MODEL (
  name staging.member_changes,
  kind VIEW,
  owner marketing,
  tags (marketing)
);

SELECT member_id, LOWER(plan)::TEXT AS plan, changed_at
FROM raw.member_changes
