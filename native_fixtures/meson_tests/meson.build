project('meson_tests', 'c')

probe = executable('probe', 'probe.c', build_by_default: false)

test('passes', probe, args: ['exit', '0'], suite: 'quick')
test('fails', probe, args: ['exit', '1'])
test('skips', probe, args: ['exit', '77'])
test('fails_as_declared', probe, args: ['exit', '1'], should_fail: true)
test('aborts_as_declared', probe, args: ['abort'], should_fail: true)
test('overflows_though_declared_to_fail', probe, args: ['overflow'], should_fail: true)
test('sees_its_environment', probe, args: ['getenv', 'COLOUR'], env: {'COLOUR': 'green'})
test('runs_in_its_directory', probe, args: ['open', 'probe.c'], workdir: meson.current_source_dir())
test('tap_passes', probe, args: ['print', '1..2', 'ok 1', 'not ok 2 # TODO'], protocol: 'tap')
test('tap_fails', probe, args: ['print', '1..2', 'ok 1', 'not ok 2 - rounding'], protocol: 'tap')
