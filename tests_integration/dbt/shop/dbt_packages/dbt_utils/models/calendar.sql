{{ config(alias="their_calendar") }}
select 'theirs' as owner
