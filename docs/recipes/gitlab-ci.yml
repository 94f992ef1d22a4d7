# Add to .gitlab-ci.yml. The full Python images have gcc and its sanitizers.
sanitize:
  stage: test
  image: python:3.13
  parallel:
    matrix:
      - TOOLS: ["asan,ubsan,lsan", tsan]
  variables:
    XDG_CACHE_HOME: $CI_PROJECT_DIR/.cache
  cache:
    key: sanitize-$CI_JOB_NAME_SLUG
    paths: [.cache/pytest-sanitize, .pytest_cache]
    when: always
  script:
    - pip install "${SANITIZE_PLUGIN:?set it to the git+ URL or wheel of pytest-sanitize}"
    - pytest --sanitize="$TOOLS" --sanitize-report="reports/$CI_JOB_ID.json"
  artifacts:
    when: always
    paths: [reports]

sanitize-report:
  stage: .post
  image: python:3.13
  when: always
  script:
    - pip install "${SANITIZE_PLUGIN:?set it to the git+ URL or wheel of pytest-sanitize}"
    - pytest-sanitize merge reports/*.json --report=sanitize.html --report=sanitize.xml
  artifacts:
    when: always
    paths: [sanitize.html]
    reports:
      junit: sanitize.xml
