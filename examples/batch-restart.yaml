# Twenty inputs, four at a time. One is no number, so the batch fails until that job is corrected and
# restarted; docs/batch.md shows how.
apiVersion: radix.equinor.com/v1
kind: RadixBatch
metadata:
  name: halves
spec:
  maxParallel: 4
  template:
    spec:
      containers:
        - name: halve
          image: busybox:1.37
          command: [sh, -c, 'expr "$(cat /mnt/payload/payload)" / 2']
  jobs:
    - {name: j01, payload: "2"}
    - {name: j02, payload: "4"}
    - {name: j03, payload: "6"}
    - {name: j04, payload: "8"}
    - {name: j05, payload: "10"}
    - {name: j06, payload: "12"}
    - {name: j07, payload: "14"}
    - {name: j08, payload: "16"}
    - {name: j09, payload: "18"}
    - {name: j10, payload: "20"}
    - {name: j11, payload: "22"}
    - {name: j12, payload: "24"}
    - {name: j13, payload: "twenty-six"}
    - {name: j14, payload: "28"}
    - {name: j15, payload: "30"}
    - {name: j16, payload: "32"}
    - {name: j17, payload: "34"}
    - {name: j18, payload: "36"}
    - {name: j19, payload: "38"}
    - {name: j20, payload: "40"}
