version: "2"
run:
  build-tags: [manual]
linters:
  enable: [copyloopvar, errorlint, gocritic, misspell, nilnesserr, revive, unconvert, unparam, wastedassign]
  settings:
    misspell:
      ignore-rules: [mont]
formatters:
  enable: [gofmt]
issues:
  max-same-issues: 0
