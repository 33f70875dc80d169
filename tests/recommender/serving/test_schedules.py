"""A schedule means what it means to a Kubernetes CronJob."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.errors import UsageError
from recommender.serving.schedules import parse_schedule
from tests.scenarios import manifests
from tests.servers.api_client import ApiError

MONTHS = ["jan", "Feb", "MAR", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
WEEKDAYS = ["sun", "Mon", "TUE", "wed", "thu", "fri", "sat"]
# Each is a day or two before the zone's clocks change: by an hour, by half an hour, or at midnight.
STARTS = [
    ("UTC", "2028-02-27"),
    ("Europe/Berlin", "2027-03-27"),
    ("Europe/Berlin", "2027-10-30"),
    ("Australia/Lord_Howe", "2027-04-02"),
    ("Australia/Lord_Howe", "2027-10-01"),
    ("America/Santiago", "2027-04-02"),
    ("America/Santiago", "2027-09-03"),
    ("Asia/Kathmandu", "2027-12-30"),
]
REFUSED = [
    *("", "* * * *", "* * * * * *", "60 * * * *", "* 24 * * *", "* * 0 * *", "* * * 13 *", "* * * * 8"),
    *("* * * * fri-mon", "*/0 * * * *", "1-2-3 * * * *", "* * L * *", "* * * * mon#2", "* * * * monday"),
    *("@reboot", "@every", "@every soon", "TZ=Europe/Berlin 0 6 * * *", "٣ * * * *", "-1 * * * *"),
]


def firings(text, start, count, zone="UTC"):
    schedule, moment, found = parse_schedule(text, zone), datetime.fromisoformat(start + "Z"), []
    for _ in range(count):
        moment = schedule.next_after(moment)
        found.append(f"{moment:%a %m-%d %H:%M}")
    return found


@st.composite
def fields(draw, low, high, names=()):
    """The text of a field, the numbers that it stands for, and whether it is a plain star."""

    def spelt(number):
        return draw(st.sampled_from([str(number), f"{number:02}", *names[number - low : number - low + 1]]))

    words, numbers, star = [], set(), False
    shapes = st.sampled_from(["*", "?", "*/s", "a", "a-b", "a-b/s", "a/s"])
    for shape in draw(st.lists(shapes, min_size=1, max_size=3)):
        a, b = sorted(draw(st.tuples(st.integers(low, high), st.integers(low, high))))
        step = draw(st.integers(1, 9)) if "s" in shape else 1
        first, last = (low, high) if "a" not in shape else (a, {"a": a, "a/s": high}.get(shape, b))
        words.append("".join({"a": spelt(a), "b": spelt(b), "s": str(step)}.get(c, c) for c in shape))
        numbers |= {n for n in range(first, last + 1) if (n - first) % step == 0}
        star |= "a" not in shape and step == 1
    return ",".join(words), numbers, star


@settings(max_examples=120)
@given(
    st.tuples(fields(0, 59), fields(0, 23), fields(1, 31), fields(1, 12, MONTHS), fields(0, 6, WEEKDAYS)),
    st.sampled_from(STARTS),
    st.integers(0, 3 * 86400),
)
def test_the_next_time_is_the_one_found_by_watching_the_clock(parts, place, offset_seconds):
    words, (minutes, hours, days, months, weekdays), stars = zip(*parts, strict=True)
    zone, start = place[0], datetime.fromisoformat(place[1] + "T00:00Z") + timedelta(seconds=offset_seconds)

    def due(moment):
        clock = moment.astimezone(ZoneInfo(zone))
        if clock.minute not in minutes or clock.hour not in hours or clock.month not in months:
            return False
        by_date, by_name = clock.day in days, int(clock.strftime("%w")) in weekdays
        return (by_date and by_name) if stars[2] or stars[4] else (by_date or by_name)

    first, last = (start.replace(second=0) + timedelta(minutes=n) for n in (1, 4 * 1440 - 1))
    expected = next(filter(due, (first + timedelta(minutes=n) for n in range(4 * 1440 - 1))), None)
    try:
        found = parse_schedule(" ".join(words), zone).next_after(start)
    except UsageError:  # such as 31 June
        assert expected is None
    else:
        assert found == expected if expected else due(found) and found > last


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 6 * * 1-5", ["Fri 01-01 06:00", "Mon 01-04 06:00"]),
        ("0 6 * * 0", ["Sun 01-03 06:00", "Sun 01-10 06:00"]),
        ("0 6 * * 6-7", ["Sat 01-02 06:00", "Sun 01-03 06:00"]),
        ("0 6 ? * SUN-thu", ["Sun 01-03 06:00", "Mon 01-04 06:00"]),
        ("0 6 3 * fri", ["Fri 01-01 06:00", "Sun 01-03 06:00"]),
        ("0 6 */10 * sat", ["Fri 01-01 06:00", "Sat 01-02 06:00"]),
        (" 0\t0  29 2 * \n", ["Tue 02-29 00:00", "Sun 02-29 00:00"]),
        ("@hourly", ["Fri 01-01 01:00", "Fri 01-01 02:00"]),
        ("@daily", ["Sat 01-02 00:00", "Sun 01-03 00:00"]),
        ("@weekly", ["Sun 01-03 00:00", "Sun 01-10 00:00"]),
        ("@monthly", ["Mon 02-01 00:00", "Mon 03-01 00:00"]),
        ("@yearly", ["Sat 01-01 00:00", "Mon 01-01 00:00"]),
        ("@every 1h30m", ["Fri 01-01 01:30", "Fri 01-01 03:00"]),
    ],
)
def test_familiar_schedules_fire_when_a_cronjob_would(text, expected):
    assert firings(text, "2027-01-01T00:00", 2) == expected


def test_a_skipped_time_does_not_fire_and_a_repeated_one_fires_twice():
    assert firings("30 2 * * *", "2027-03-27T12:00", 1, "Europe/Berlin") == ["Mon 03-29 00:30"]
    autumn = firings("30 2 * * *", "2027-10-30T12:00", 3, "Europe/Berlin")
    assert autumn == ["Sun 10-31 00:30", "Sun 10-31 01:30", "Mon 11-01 01:30"]


@pytest.mark.parametrize(
    "text", [*REFUSED, "0 0 30 2 *", "1," * 600 + " * * * *"], ids=lambda text: text[:30]
)
def test_a_bad_schedule_is_refused_by_name(text):
    with pytest.raises(UsageError, match="--schedule"):
        parse_schedule(text).next_after(datetime(2027, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize("zone", ["", "Mars/Olympus", "Europe", "../UTC", "a\0b"])
def test_a_bad_zone_is_refused_by_name(zone):
    with pytest.raises(UsageError, match="--time-zone"):
        parse_schedule("@daily", zone)


def test_the_api_server_takes_and_refuses_the_same_schedules(control_plane, namespace):
    def taken(text):
        cronjob = manifests.cronjob(namespace, "trial", text)
        try:
            return bool(
                control_plane.request(
                    "POST", control_plane.path("CronJob", None, namespace), cronjob, dryRun="All"
                )
            )
        except ApiError as error:
            assert error.status == 422
            return False

    assert [text for text in REFUSED if taken(text)] == []
    for text in ("? ? ? ? ?", "5/15 1,,2 */2 Jan-MAR/2 SUN-thu", "@midnight", "@annually", "@every 1.5h"):
        assert taken(text)
        assert parse_schedule(text)
