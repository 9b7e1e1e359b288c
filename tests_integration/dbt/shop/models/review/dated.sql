select '{{ run_started_at.strftime("%C") }}' as century
