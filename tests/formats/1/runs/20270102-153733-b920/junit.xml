<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="suite" tests="2" failures="1" errors="0" time="0.022">
<testsuite name="suite.command" tests="1" failures="0" errors="0" time="0.022" timestamp="2027-01-02T15:37:33">
<testcase classname="suite.command" name="t" time="0.022"/>
</testsuite>
<testsuite name="suite.noop" tests="1" failures="1" errors="0" time="0.000" timestamp="2027-01-02T15:37:33">
<testcase classname="suite.noop" name="t" time="0.000"><failure type="verify" message="exited with 1">evalfleet show 20270102-153733-b920 t.noop.1</failure></testcase>
</testsuite>
</testsuites>
