-- Each member's plan, with its history.
MODEL (
  name core.members,
  kind SCD_TYPE_2_BY_TIME (unique_key member_id, updated_at_name changed_at),
  owner marketing,
  tags (marketing),
  audits (accepted_values(column := plan, is_in := ('annual', 'monthly')))
);

SELECT member_id, plan, changed_at
FROM staging.member_changes
WHERE changed_at <= @end_ts
QUALIFY ROW_NUMBER() OVER (PARTITION BY member_id ORDER BY changed_at DESC) = 1
