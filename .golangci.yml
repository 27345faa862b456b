version: "2"
run:
  build-tags: [manual]
linters:
  enable: [copyloopvar, errorlint, gocritic, misspell, nilnesserr, revive, unconvert, unparam, wastedassign]
  settings:
    misspell:
      ignore-rules: [mont]
  exclusions:
    rules:
      # A test's function literal often has a type that its user dictates.
      - {path: _test\.go, linters: [unparam], text: '\$[0-9]+ - result'}
formatters:
  enable: [gofmt]
issues:
  max-same-issues: 0
